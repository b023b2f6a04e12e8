package verbs

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

// Reply is the KEY=VALUE words of an answer.
type Reply map[string]string

func parseReply(line string) (Reply, error) {
	verdict, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
	switch verdict {
	case "ok":
		r := Reply{}
		for word := range strings.FieldsSeq(rest) {
			key, value, _ := strings.Cut(word, "=")
			r[key] = value
		}
		return r, nil
	case "error":
		number, text, _ := strings.Cut(rest, " ")
		if errno, err := strconv.Atoi(number); err == nil {
			return nil, &Error{errno, text}
		}
	}
	return nil, fmt.Errorf("the agent's answer makes no sense: %.80q", line)
}

// Uint returns a number, or 0 if there is none.
func (r Reply) Uint(key string) uint64 {
	n, _ := strconv.ParseUint(r[key], 0, 64)
	return n
}

// Int is Uint for counts and lengths.
func (r Reply) Int(key string) int { return int(r.Uint(key)) }

func (r Reply) bytes(key string) []byte {
	b, _ := hex.DecodeString(r[key])
	return b
}

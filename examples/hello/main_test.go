package main

import (
	"os"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func Example() {
	if runtime.GOOS == "linux" {
		address = "127.0.71.1:7471" // out of the way of other tests
	}
	main()
	// Output: "hello, RDMA"
}

func TestTwentyLinesAsInTheManual(t *testing.T) {
	source, err := os.ReadFile("main.go")
	require.NoError(t, err)
	function := string(regexp.MustCompile(`(?s)func main\(\) \{.*?\n\}\n`).Find(source))
	assert.Equal(t, 20, strings.Count(function, "\n"))
	manual, err := os.ReadFile("../../docs/embedding.md")
	require.NoError(t, err)
	assert.Contains(t, string(manual), function)
}

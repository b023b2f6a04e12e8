package layout

import (
	"go/ast"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

func read(t *testing.T, name string) string {
	text, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(text)
}

// captures returns the first group of each match.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// firstColumn returns the code spans in the first column of the text's tables.
func firstColumn(text string) []string {
	return captures("`([^`]+)`", strings.Join(captures(`(?m)^\|([^|]*)`, text), ""))
}

// literals returns every string in the product's source.
func literals(t *testing.T) (all []string) {
	for _, file := range sources(t) {
		ast.Inspect(file, func(node ast.Node) bool {
			if literal, ok := node.(*ast.BasicLit); ok {
				text, _ := strconv.Unquote(literal.Value)
				all = append(all, text)
			}
			return true
		})
	}
	return all
}

func TestManualHasEveryCounter(t *testing.T) {
	fabric := transport.NewFabric(transport.FabricConfig{RealTime: true})
	link, err := fabric.Attach(netip.MustParseAddr("192.0.2.1"))
	require.NoError(t, err)
	device, err := roce.Open(roce.Config{Link: transport.Impair(link, transport.Impairment{Loss: 0.5})})
	require.NoError(t, err)
	defer device.Close()
	counters := device.Counters()
	maps.Copy(counters, fabric.Counters())
	// The other links need a network or privileges, so their names come from the source.
	ofALink := regexp.MustCompile(`^(drop|tx|rx|xsk)_[a-z_]+$`)
	for _, text := range literals(t) {
		if ofALink.MatchString(text) {
			counters[text] = 0
		}
	}
	_, tables, _ := strings.Cut(read(t, "../../docs/troubleshooting.md"), "\n## Counters\n")
	assert.ElementsMatch(t, slices.Collect(maps.Keys(counters)), firstColumn(tables), "the code's counters, then the manual's")
}

func TestManualQuotesRealMessages(t *testing.T) {
	source := strings.Join(literals(t), "\n")
	symptoms, _, _ := strings.Cut(read(t, "../../docs/troubleshooting.md"), "\n## It is slow\n")
	require.NotEmpty(t, firstColumn(symptoms))
	for _, message := range firstColumn(symptoms) {
		assert.True(t, strings.Contains(source, message), "no message has %q", message)
	}
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	front, err := filepath.Glob("../../*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, page := range append(pages, front...) {
		for _, link := range captures(`\]\(([^):\s]+)\)`, read(t, page)) {
			name, anchor, _ := strings.Cut(link, "#")
			target := page
			if name != "" {
				target = filepath.Join(filepath.Dir(page), name)
			}
			if _, err := os.Stat(target); !assert.NoError(t, err, page) || anchor == "" {
				continue
			}
			var anchors []string
			for _, heading := range captures(`(?m)^#+ (.*)`, read(t, target)) {
				anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
			}
			assert.Contains(t, anchors, anchor, "%s links to %s", page, link)
		}
	}
}

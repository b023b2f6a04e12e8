// Package interop holds the tests of goroce against kernel rxe in the lab:
// the verbs, byte for byte, through the agent, and the stock tools against
// their twins. It has no code of its own.
package interop

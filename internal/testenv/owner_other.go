//go:build !unix

package testenv

import "os"

// Here each user has a temporary folder of their own.
func ownedByUs(os.FileInfo) bool { return true }

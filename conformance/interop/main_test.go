package interop

import (
	"testing"

	"github.com/goroce/goroce/internal/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

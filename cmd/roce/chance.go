package main

import (
	"errors"
	"strconv"
	"strings"
)

// parseChance reads the value of --loss. A bare 1 is refused with the larger
// numbers, since whoever writes it most likely means 1%.
func parseChance(s string) (float64, error) {
	number, percent := strings.CutSuffix(s, "%")
	chance, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if percent {
		chance /= 100
	}
	if err != nil || !(chance >= 0 && chance < 1 || chance == 1 && percent) {
		return 0, errors.New("give a chance such as 5% or 0.05")
	}
	return chance, nil
}

package roce

const MaxWays = maxWays

// Ways returns how many routes the connection manager keeps.
func (d *Device) Ways() int {
	d.manager.mu.Lock()
	defer d.manager.mu.Unlock()
	return len(d.manager.ways)
}

// Diagnose is what the connection manager does for each peer that falls silent.
func (d *Device) Diagnose(silence error) error { return d.manager.diagnose(silence) }

package roce

const MaxWays = maxWays

// Ways returns how many routes the connection manager keeps.
func (d *Device) Ways() int {
	d.manager.mu.Lock()
	defer d.manager.mu.Unlock()
	return len(d.manager.ways)
}

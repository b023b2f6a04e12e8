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

// FillKeys uses up the device's keys.
func (d *Device) FillKeys() error {
	return d.exclusively(func() (err error) {
		for keys := d.engine.Keys(); err == nil && keys.Len() < MaxKeys; {
			_, err = keys.AllocWindow(0, WindowType1)
		}
		return err
	})
}

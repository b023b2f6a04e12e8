package transport

import "os"

// OpenTAP returns a link that exchanges Ethernet frames through an existing
// TAP device, as a virtual machine would: the host's side of the device, and
// any bridge that it is part of, is the link's segment. It works on Linux.
func OpenTAP(name string, config FrameConfig) (Link, error) {
	return newFrameLink(config, "TAP device "+name, func() (frameWire, error) {
		file, err := openTAPFile(name)
		return tapWire{file}, err
	})
}

type tapWire struct{ *os.File }

func (w tapWire) readFrame(buffer []byte) (int, error) { return w.Read(buffer) }

func (w tapWire) writeFrame(frame []byte) error {
	_, err := w.Write(frame)
	return err
}

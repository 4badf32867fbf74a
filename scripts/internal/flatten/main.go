// Flatten writes the scripts that Redis runs from their sources in src. A script
// cannot load another, so each line of the form
//
//	--include lib/name.lua
//
// is replaced by that file. go generate runs it in the scripts folder.
package main

import (
	"bytes"
	"io/fs"
	"log"
	"os"
)

func main() {
	scripts, err := flattenAll(os.DirFS("src"))
	if err != nil {
		log.Fatal(err)
	}
	for name, text := range scripts {
		if err := os.WriteFile(name, text, 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// flattenAll returns the text of each script, by the name of its file.
func flattenAll(src fs.FS) (map[string][]byte, error) {
	names, err := fs.Glob(src, "*.lua")
	if err != nil {
		return nil, err
	}
	scripts := map[string][]byte{}
	for _, name := range names {
		if scripts[name], err = flatten(src, name); err != nil {
			return nil, err
		}
	}
	return scripts, nil
}

func flatten(src fs.FS, name string) (flat []byte, err error) {
	source, err := fs.ReadFile(src, name)
	if err != nil {
		return nil, err
	}
	for line := range bytes.Lines(source) {
		if included, ok := bytes.CutPrefix(line, []byte("--include ")); ok {
			if line, err = fs.ReadFile(src, string(bytes.TrimSpace(included))); err != nil {
				return nil, err
			}
		}
		flat = append(flat, line...)
	}
	return flat, nil
}

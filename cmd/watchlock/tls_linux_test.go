package main

import (
	"encoding/pem"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/alicebob/miniredis/v2"
)

func TestTLSTrustsOnlyTheNamedAuthority(t *testing.T) {
	t.Parallel()
	web := httptest.NewTLSServer(nil) // only for its certificate, which is good for loopback
	web.Close()
	mini, err := miniredis.RunTLS(web.TLS)
	if err != nil {
		t.Fatal(err)
	}
	defer mini.Close()

	r := rigAt(t, "rediss://"+mini.Addr())
	r.start("status", "k").exits(exitUnavailable, "unknown authority")
	r.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw})), 0o644)
	cmd := r.command(r.program, "run", "k", "--", "echo", "ran")
	cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+filepath.Join(r.dir, "ca.pem"))
	r.launch(cmd).exits(0, "ran")
	r.start("status", "k", "--url=redis://"+mini.Addr()).exits(exitUnavailable, "begin the URL with rediss")
}

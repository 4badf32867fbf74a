package main

import "github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"

// withDeployment opens the Redis that the command line names, for the time of use.
func withDeployment(config *endpoint.Config, use func(*endpoint.Deployment) error) error {
	d, err := endpoint.Open(*config)
	if err != nil {
		return err
	}
	passwords = d.Passwords
	defer d.Close()
	return use(d)
}

// unavailable reports that Redis did not answer a request, or refused it.
func unavailable(d *endpoint.Deployment, err error) error {
	return exitError{exitUnavailable, d.Explain(err)}
}

// Checks dashboards against the schemas in Grafana's own SDK.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/grafana/grafana-foundation-sdk/go/cog/plugins"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
)

// The SDK reports success as an empty list of errors.
func strictly(schema interface{ UnmarshalJSONStrict([]byte) error }, text []byte) error {
	if err := schema.UnmarshalJSONStrict(text); err != nil && err.Error() != "" {
		return err
	}
	return nil
}

func check(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var parts struct {
		Panels []struct {
			FieldConfig json.RawMessage
			Targets     []json.RawMessage
		}
	}
	problems := []error{json.Unmarshal(text, &parts), strictly(new(dashboard.Dashboard), text)}
	// A panel's own reader takes these two on trust.
	for _, panel := range parts.Panels {
		problems = append(problems, strictly(new(dashboard.FieldConfigSource), panel.FieldConfig))
		for _, target := range panel.Targets {
			problems = append(problems, strictly(new(prometheus.Dataquery), target))
		}
	}
	var parsed dashboard.Dashboard
	problems = append(problems, json.Unmarshal(text, &parsed))
	return errors.Join(append(problems, parsed.Validate())...)
}

func main() {
	// Without these, panels' options would pass as anything.
	plugins.RegisterDefaultPlugins()
	for _, path := range os.Args[1:] {
		if err := check(path); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", path, err)
			os.Exit(1)
		}
	}
}

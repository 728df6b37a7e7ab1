"""Records each call, in the audit log and as an OpenTelemetry span."""

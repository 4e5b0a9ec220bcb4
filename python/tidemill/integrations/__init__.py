"""tidemill inside other libraries' training loops. See docs/integrations.md."""

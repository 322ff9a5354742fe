"""Values that every layer shares: errors, architectures, policies, options, decisions and stored formats."""

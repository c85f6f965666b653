"""Running `lungfish serve` under systemd or launchd."""

"""What every layer shares: pytrees, status codes, control flow, storage and XLA."""

"""What `sandlease serve` and the `remote` provider say to each other, in version 1 of the API."""

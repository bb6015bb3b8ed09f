"""The accuracy check: `cases` chooses the inputs, `rule` the allowed error, and `comparison` runs both sides."""

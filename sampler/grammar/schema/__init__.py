"""From a JSON schema to Lark that allows only valid values."""

"""All that is known of particular models and their libraries."""

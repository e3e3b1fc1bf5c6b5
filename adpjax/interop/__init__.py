"""The models and environments of other libraries."""

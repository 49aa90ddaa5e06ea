"""The hs-assets command."""

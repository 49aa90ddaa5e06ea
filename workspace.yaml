load_from:
  - python_module:
      module_name: hs_assets.definitions
      location_name: hs-assets

"""`tidemill convert`. A reader gives a state whose tensors are `Deferred` until a writer reads them."""

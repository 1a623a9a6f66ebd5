"""The steps of `lshdb dedupe`, on this machine or on a Dask cluster."""

"""OpenStack Cinder's driver for Varve. It is `varve_cinder.driver.VarveDriver`."""

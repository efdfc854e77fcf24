//! Block volumes: what keys and blocks mean.

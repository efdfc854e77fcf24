//! Protected segments.

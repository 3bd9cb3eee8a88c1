//! The vocabulary and traits that every part of Weft shares.

"""Tool calls: how a syntax is described, derived from a template, read from a reply and enforced by a grammar."""

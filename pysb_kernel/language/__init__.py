"""The eval-* checker, rewriter, budgets and guards. Imports only the standard library."""

"""The one way from what a user states to the cost model's inputs. Nothing here reads a file or the store."""

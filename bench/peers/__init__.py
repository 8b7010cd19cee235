"""What Shardwright's figures are held against. bench/peer.py runs one; bench/compare.py runs both sides."""

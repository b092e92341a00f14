"""Every feature through every interface that has it, beside a peer or a floor."""

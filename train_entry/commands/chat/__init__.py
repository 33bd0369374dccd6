"""The work of `podtrain chat`: a conversation with a trained model, and its terminal."""

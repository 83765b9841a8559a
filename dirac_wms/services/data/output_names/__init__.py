"""Works out which logical names a submission writes, and checks that no other result has them."""

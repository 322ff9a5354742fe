"""One rewrite a module. `order` puts them among TVM's own."""

"""Small backbones and judges that train in a minute, with no download."""

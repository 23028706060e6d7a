# Where the current servers are kept, for every checkout of this user.
if [ "$(id -u)" -eq 0 ]; then
  # PostgreSQL runs as "nobody" then, who cannot enter root's home.
  cache=${LANEBUS_CURRENT:-/var/cache/lanebus-current}
else
  cache=${LANEBUS_CURRENT:-${XDG_CACHE_HOME:-$HOME/.cache}/lanebus-current}
fi
root=$cache/root

# Node's built-in modules are in a shared folder, where they may have been cleared away, or replaced by another user.
is_fetched() { grep -qs Valkey "$cache/versions" && [ -O "$cache/node-builtins" ]; }

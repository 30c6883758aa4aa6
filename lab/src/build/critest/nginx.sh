#!/bin/sh
# What critest uses of nginx: a page, a PID file, and a first process with this name and the arguments as its title.
echo $$ >/var/run/nginx.pid
httpd -f -p "$1" -h /var/www &
wait

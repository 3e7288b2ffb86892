#!/bin/sh
# Puts GoogleTest's sources in build/googletest. Needs no root.
set -eu
cd "$(dirname "$0")/.."
mkdir -p build
cd build
if [ -d /usr/src/googletest ]; then
  cp -r /usr/src/googletest googletest
elif command -v apt-get >/dev/null; then
  mkdir -p apt/lists/partial apt/cache
  cd apt
  set -- -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o "APT::Sandbox::User=$(id -un)"
  apt-get "$@" update
  apt-get "$@" download googletest
  dpkg-deb -x googletest_*.deb .
  mv usr/src/googletest ..
  cd ..
  rm -r apt
else
  git clone --quiet --depth 1 --branch v1.15.2 https://github.com/google/googletest
fi

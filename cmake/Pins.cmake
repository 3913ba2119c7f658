# The source archives that the build downloads when the system lacks a library.
#
# pagedkv_pin(<name> <version> FROM <address> <sha256>... KEEP <pattern> <folder>...)
# The addresses are tried in order. One that starts with pool/ is a path in Debian's archive, and
# belongs to its stable release, whose files stay for years. What matches a pattern is kept in that
# folder, and the rest of the archive is dropped.
include_guard(GLOBAL)

function(pagedkv_pin name version)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "FROM;KEEP")
  set_property(GLOBAL PROPERTY pagedkv_${name}_version ${version})
  set_property(GLOBAL PROPERTY pagedkv_${name}_from ${arg_FROM})
  set_property(GLOBAL PROPERTY pagedkv_${name}_keep ${arg_KEEP})
endfunction()

pagedkv_pin(highway 1.2.0
  FROM pool/main/h/highway/highway_1.2.0.orig.tar.gz
       7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343
       https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
       7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343
  KEEP hwy/*.h include/hwy  hwy/ops include/hwy  hwy/contrib/math/*.h include/hwy/contrib/math
       LICENSE* licenses)

pagedkv_pin(json 3.11.3
  FROM pool/main/n/nlohmann-json3/nlohmann-json3_3.11.3.orig.tar.gz
       0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406
       https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
       0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406
  KEEP single_include/nlohmann include  LICENSE.MIT licenses)

pagedkv_pin(xxhash 0.8.3
  FROM pool/main/x/xxhash/xxhash_0.8.3.orig.tar.gz
       aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80
       https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
       aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80
  KEEP xxhash.h include  LICENSE licenses)

pagedkv_pin(libmd 1.1.0
  FROM pool/main/libm/libmd/libmd_1.1.0.orig.tar.xz
       1bd6aa42275313af3141c7cf2e5b964e8b1fd488025caf2f971f43b00776b332
       https://libbsd.freedesktop.org/releases/libmd-1.1.0.tar.xz
       1bd6aa42275313af3141c7cf2e5b964e8b1fd488025caf2f971f43b00776b332
  KEEP include/sha2.h include  src/sha2.c src  src/local-link.h src  COPYING licenses)

# This header is installed for users, so the newer one comes first. Debian has only 1.0.
pagedkv_pin(dlpack 1
  FROM https://github.com/dmlc/dlpack/archive/refs/tags/v1.3.tar.gz
       f3d567f885f6c142183afc91a58873b31d0e0b36faa2e45c232b98c74596404f
       pool/main/d/dlpack/dlpack_1.0.orig.tar.gz
       f8cfdcb634ff3cf0e3d9a3426e019e1c6469780a3b0020c9bc4ecc09cf9abcb1
  KEEP include/dlpack include  LICENSE licenses)

pagedkv_pin(cli11 2.4.1
  FROM pool/main/c/cli11/cli11_2.4.1+ds.orig.tar.xz
       0b8fbf2398875f15f30a675c7f412123a2aaa38df2863e991de72004fd5f1292
       https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.1.tar.gz
       73b7ec52261ce8fe980a29df6b4ceb66243bb0b779451dbd3d014cfec9fdbb58
  KEEP include/CLI include  LICENSE licenses)

pagedkv_pin(rapidjson 1.1.0
  FROM pool/main/r/rapidjson/rapidjson_1.1.0+dfsg2.orig.tar.gz
       92aa6402743012e5f2c3db17def1ff5273df4f3ca7a8f8ed9f1041d392c14ce7
       https://github.com/Tencent/rapidjson/archive/refs/tags/v1.1.0.tar.gz
       bf7ced29704a1e696fbccf2a2b4ea068e7774fa37f6d7dd4039d0787f8bed98e
  KEEP include/rapidjson include  license.txt licenses)

pagedkv_pin(hiredis 1.2.0
  FROM pool/main/h/hiredis/hiredis_1.2.0.orig.tar.gz
       82ad632d31ee05da13b537c124f819eb88e18851d9cb0c30ae0552084811588c
       https://github.com/redis/hiredis/archive/refs/tags/v1.2.0.tar.gz
       82ad632d31ee05da13b537c124f819eb88e18851d9cb0c30ae0552084811588c
  KEEP *.h include/hiredis  *.c src  COPYING licenses)

# These two are for the tests alone.
pagedkv_pin(googletest 1.16.0
  FROM pool/main/g/googletest/googletest_1.16.0.orig.tar.gz
       2f54382b5d13d6cd0be2afc524f1e510d37f8ba78c2d439c5bea64ef37e30d01
       https://github.com/google/googletest/archive/refs/tags/v1.16.0.tar.gz
       78c676fc63881529bf97bf9d45948d905a66833fbfa5318ea2cd7478cb98f399
  KEEP CMakeLists.txt .  googletest/CMakeLists.txt googletest  googletest/cmake googletest
       googletest/include googletest  googletest/src googletest  LICENSE licenses)

pagedkv_pin(simde 0.8.2
  FROM pool/main/s/simde/simde_0.8.2.orig.tar.xz
       f2bae058deef71f59420def3e754e09c0b2b73adede3f23908823fe98a7b2641
       https://github.com/simd-everywhere/simde/archive/refs/tags/v0.8.2.tar.gz
       ed2a3268658f2f2a9b5367628a85ccd4cf9516460ed8604eed369653d49b25fb
  KEEP simde include  COPYING licenses)

name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: pipx run --spec 'cibuildwheel>=4.3,<5' cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  images:
    needs: wheels
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build from the released wheel
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-${{ matrix.arch }}"
          docker build -f deploy/Dockerfile --build-arg "WHEEL=$(ls dist/*-cp311-*.whl)" -t "$image" .
          docker run --rm "$image" plan
          docker push "$image"

  publish:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
          path: dist
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: azure/setup-helm@v4
      - name: Publish one image for both architectures, the wheels and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          version=${GITHUB_REF_NAME#v}
          image="ghcr.io/${GITHUB_REPOSITORY,,}:$version"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          helm package deploy/helm/paddock --version "$version" --app-version "$version" -d dist
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*.whl dist/*.tgz

// Reads and decodes with TensorFlow.js the model whose path is on each line of standard input, then answers a line.
const fs = require("fs");
const path = require("path");
const tf = require("@tensorflow/tfjs-core");
require("@tensorflow/tfjs-backend-cpu");

function read(file) {
  const { buffer, byteOffset, byteLength } = fs.readFileSync(file);
  return byteLength === buffer.byteLength ? buffer : buffer.slice(byteOffset, byteOffset + byteLength);
}

function load(entry) {
  const root = JSON.parse(fs.readFileSync(entry, "utf8"));
  const manifest = root.weightsManifest ?? root;
  const shards = manifest.flatMap((group) => group.paths.map((name) => read(path.join(path.dirname(entry), name))));
  return tf.io.decodeWeights(shards, tf.io.getWeightSpecs(manifest));
}

tf.enableProdMode();
tf.setBackend("cpu").then(() => {
  require("readline")
    .createInterface({ input: process.stdin })
    .on("line", (entry) => {
      const tensors = load(entry);
      fs.writeSync(1, `${Object.keys(tensors).length}\n`);
      tf.dispose(tensors);
    });
  fs.writeSync(1, "0\n");
});

// Preloaded into the Node process behind CDKTF. A provider's index.js requires each of its hundreds of
// resources; the lazy-index.js that it ships beside it exports the same, and requires each on first use.
const Module = require("node:module");

const INDEX = /(?<=\/@cdktf\/provider-(?:google|kubernetes)\/lib\/)index\.js$/;
const resolve = Module._resolveFilename;

Module._resolveFilename = (...request) => resolve.apply(Module, request).replace(INDEX, "lazy-index.js");

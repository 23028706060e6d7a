// CommonJS, since only require() loads a package on demand, in the same tick, and in a way that bundlers follow.
exports.loadCroner = () => require("croner");

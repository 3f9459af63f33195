// Preloaded into kinesis-mock, which has no setting for its listen address and defaults to every interface.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...options) {
  return listen.call(this, port, "127.0.0.1", ...options.filter((option) => typeof option !== "string"));
};

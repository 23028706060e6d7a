import { createSocket } from "node:dgram";
import { existsSync } from "node:fs";
import { createServer } from "node:net";
import { delimiter, join } from "node:path";

/** The path of a program on PATH, in the sbin folders, or in one of `alsoIn`. */
export function findProgram(name: string, alsoIn: string[] = []) {
  const folders = [...alsoIn, ...(process.env.PATH ?? "").split(delimiter), "/usr/sbin", "/usr/local/sbin"];
  return folders.map((folder) => join(folder, name)).find((path) => existsSync(path));
}

/**
 * A port stays free until its server starts, and while it restarts, so any test process could pick it again. Binding the
 * UDP port of the same number claims it among them all, until this process ends.
 */
function claim(port: number) {
  const socket = createSocket("udp4").unref();
  return new Promise<boolean>((resolve) => {
    socket.once("error", () => socket.close(() => resolve(false)));
    socket.bind(port, "127.0.0.1", () => resolve(true));
  });
}

/** Below the range that the system gives to outgoing sockets, so that none takes the port while a broker restarts. */
export async function freePort(): Promise<number> {
  const port = 10_000 + Math.floor(Math.random() * 20_000);
  if (!(await claim(port))) return freePort();
  const server = createServer();
  const free = await new Promise((resolve) => {
    server.once("error", () => resolve(false));
    server.listen(port, "127.0.0.1", () => server.close(() => resolve(true)));
  });
  return free ? port : freePort();
}

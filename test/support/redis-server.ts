import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Redis } from "ioredis";
import { findProgram, freePort } from "./programs.ts";

export const redisPath = process.env.REDIS_SERVER ?? findProgram("redis-server");

const DURABLE = ['save ""', "appendonly yes", "repl-diskless-sync-delay 0"];

/** A `redis-server` on loopback, in a folder of its own. */
export class RedisServer implements AsyncDisposable {
  readonly port: number;
  readonly url: string;
  readonly #folder = mkdtempSync(join(tmpdir(), "lanebus-redis-"));
  readonly #flags: string[];
  #process: ChildProcess | undefined;

  private constructor(port: number, flags: string[]) {
    this.port = port;
    this.url = `redis://127.0.0.1:${port}`;
    this.#flags = flags;
  }

  /** `config` is lines for its configuration file. */
  static async launch(config: string[] = [], role: "server" | "sentinel" = "server") {
    const server = new RedisServer(await freePort(), role === "sentinel" ? ["--sentinel"] : []);
    const lines = ["bind 127.0.0.1", `port ${server.port}`, ...(role === "server" ? DURABLE : []), ...config];
    writeFileSync(join(server.#folder, "redis.conf"), `${lines.join("\n")}\n`);
    await server.start();
    return server;
  }

  get isRunning() {
    return this.#process !== undefined;
  }

  /** One command, on a connection of its own. */
  async call<Reply = string>(command: string, ...args: (string | number | Buffer)[]) {
    const client = new Redis(this.port, "127.0.0.1", { protocol: 2, retryStrategy: null, enableReadyCheck: false });
    client.on("error", () => {});
    return (await client.call(command, args).finally(() => client.disconnect())) as Reply;
  }

  async start() {
    const child = spawn(redisPath as string, [join(this.#folder, "redis.conf"), ...this.#flags], {
      cwd: this.#folder,
      stdio: ["ignore", "pipe", "inherit"],
    });
    const kill = () => child.kill("SIGKILL");
    process.once("exit", kill);
    child.once("exit", () => process.off("exit", kill));
    this.#process = child;
    let log = "";
    await new Promise<void>((resolve, reject) => {
      child.once("exit", () => reject(new Error(`redis-server exited:\n${log}`)));
      child.stdout.on("data", (chunk) => {
        log = (log + chunk).slice(-10_000);
        if (/Ready to accept|\+monitor/.test(log)) resolve();
      });
    });
  }

  signal(signal: "SIGSTOP" | "SIGCONT") {
    this.#process?.kill(signal);
  }

  async stop(how: "clean" | "kill") {
    const child = this.#process;
    this.#process = undefined;
    if (!child || child.exitCode !== null || child.signalCode !== null) return;
    child.kill(how === "kill" ? "SIGKILL" : "SIGTERM");
    await once(child, "exit");
  }

  async [Symbol.asyncDispose]() {
    await this.stop("kill");
    rmSync(this.#folder, { recursive: true, force: true, maxRetries: 3 });
  }
}

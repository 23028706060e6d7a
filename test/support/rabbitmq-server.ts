import { type ChildProcess, execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, writeFileSync } from "node:fs";
import { rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { type Channel, connect } from "amqplib";
import { findProgram, freePort } from "./programs.ts";

/** Debian's script on PATH switches user, so the one behind it comes first. */
export const rabbitServerPath =
  process.env.RABBITMQ_SERVER ?? findProgram("rabbitmq-server", ["/usr/lib/rabbitmq/bin"]);

/** Tests run several brokers at once, where a benchmark or a campaign has the cores to itself. */
const SCHEDULERS = process.env.VITEST ? 1 : 2;
/** RabbitMQ binds its first scheduler to the first core, so brokers that run at once would all queue for that one. */
const BINDING = process.env.VITEST ? "u" : "db";
/** Few schedulers that never spin, since the clients share the cores. */
const thrifty = (schedulers: 1 | 2) =>
  `${schedulers === 1 ? "+S 1:1 +SDio 2" : "+S 2:2"} +SDcpu 1:1 +sbwt none +sbwtdcpu none +sbwtdio none`;

export interface RabbitSetup {
  /** Added to `rabbitmq.conf`. */
  config?: string;
  /** Settings of the `rabbit` application that only `advanced.config` takes, as Erlang terms. */
  advanced?: string;
  /** A node whose name server and cookie this one shares, so that the two can form a cluster. */
  beside?: RabbitServer;
  schedulers?: 1 | 2;
}

function killOnExit(child: ChildProcess) {
  const kill = () => child.kill("SIGKILL");
  process.once("exit", kill);
  child.once("exit", () => process.off("exit", kill));
  return child;
}

async function end(child: ChildProcess | undefined, signal: NodeJS.Signals) {
  if (!child || child.exitCode !== null || child.signalCode !== null) return;
  child.kill(signal);
  await once(child, "exit");
}

/** A RabbitMQ node on loopback, with a folder and an Erlang name server of its own. */
export class RabbitServer {
  readonly port: number;
  readonly url: string;
  readonly name: string;
  readonly #folder = mkdtempSync(join(tmpdir(), "lanebus-rabbitmq-"));
  readonly #env: NodeJS.ProcessEnv;
  readonly #epmd: ChildProcess | undefined;
  #process: ChildProcess | undefined;

  constructor(
    [port, distPort, epmdPort]: [number, number, number],
    { config = "", advanced = "", beside, schedulers = SCHEDULERS }: RabbitSetup,
  ) {
    const file = (name: string, text: string) => {
      writeFileSync(join(this.#folder, name), text, { mode: 0o600 });
      return join(this.#folder, name);
    };
    this.port = port;
    this.url = `amqp://127.0.0.1:${port}`;
    this.name = `lanebus${port}@localhost`;
    file(".erlang.cookie", "lanebus-tests");
    this.#env = {
      PATH: process.env.PATH,
      LANG: "C.UTF-8",
      HOME: this.#folder,
      ERL_EPMD_ADDRESS: "127.0.0.1",
      ERL_EPMD_PORT: beside ? beside.#env.ERL_EPMD_PORT : String(epmdPort),
      ERL_CRASH_DUMP_SECONDS: "0",
      RABBITMQ_NODENAME: this.name,
      RABBITMQ_NODE_IP_ADDRESS: "127.0.0.1",
      RABBITMQ_NODE_PORT: String(port),
      RABBITMQ_DIST_PORT: String(distPort),
      RABBITMQ_MNESIA_BASE: join(this.#folder, "data"),
      RABBITMQ_LOG_BASE: join(this.#folder, "log"),
      RABBITMQ_CONF_ENV_FILE: file("env.conf", ""),
      RABBITMQ_CONFIG_FILE: file("rabbitmq.conf", `log.file.level = warning\n${config}\n`),
      RABBITMQ_ADVANCED_CONFIG_FILE: file("advanced.config", `[{rabbit, [${advanced}]}].`),
      RABBITMQ_ENABLED_PLUGINS_FILE: file("plugins", "[]."),
      RABBITMQ_SCHEDULER_BIND_TYPE: BINDING,
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: `${thrifty(schedulers)} -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}`,
      RABBITMQ_CTL_ERL_ARGS: `${thrifty(schedulers)} -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}`,
      // With this, the script becomes the broker's process, which signals then reach.
      RUNNING_UNDER_SYSTEMD: "true",
    };
    const epmd = findProgram("epmd", ["/usr/local/opt/erlang/bin", "/opt/homebrew/opt/erlang/bin"]) as string;
    this.#epmd = beside ? undefined : killOnExit(spawn(epmd, [], { env: this.#env, stdio: "ignore" }));
  }

  static async launch(setup: RabbitSetup = {}) {
    const server = new RabbitServer([await freePort(), await freePort(), await freePort()], setup);
    await server.start();
    return server;
  }

  async start() {
    const child = killOnExit(spawn(rabbitServerPath as string, [], { env: this.#env, cwd: this.#folder }));
    this.#process = child;
    let log = "";
    for (const output of [child.stdout, child.stderr]) {
      output?.on("data", (chunk) => {
        log = (log + chunk).slice(-10_000);
      });
    }
    while (child.exitCode === null && child.signalCode === null) {
      if (await this.withChannel(async () => true).catch(() => false)) return;
      await sleep(100);
    }
    throw new Error(`rabbitmq-server exited:\n${log}`);
  }

  stop(how: "clean" | "kill") {
    return end(this.#process, how === "kill" ? "SIGKILL" : "SIGTERM");
  }

  /** Runs `rabbitmqctl`, and gives what it printed. */
  async ctl(...args: string[]) {
    const program = join(dirname(rabbitServerPath as string), "rabbitmqctl");
    return (await promisify(execFile)(program, ["-q", "-n", this.name, ...args], { env: this.#env })).stdout;
  }

  isVersion3() {
    return this.withChannel(async ({ connection }) => connection.serverProperties.version.startsWith("3."));
  }

  /** Acts as other software would, on a connection of its own. */
  async withChannel<T>(work: (channel: Channel & { waitForConfirms(): Promise<void> }) => Promise<T>, url = this.url) {
    const connection = await connect(url, { noDelay: true });
    connection.on("error", () => {});
    try {
      const channel = await connection.createConfirmChannel();
      channel.on("error", () => {});
      const result = await work(channel);
      await channel.waitForConfirms();
      await channel.close();
      return result;
    } finally {
      await connection.close().catch(() => {});
    }
  }

  async dispose() {
    await this.stop("kill");
    await end(this.#epmd, "SIGKILL");
    // An Erlang process that outlives the node writes a new cookie here if it finds none.
    await rm(this.#folder, { recursive: true, force: true, maxRetries: 5 });
  }
}

/** Three nodes. */
export async function launchRabbitCluster(advanced = ""): Promise<[RabbitServer, RabbitServer, RabbitServer]> {
  const first = await RabbitServer.launch({ advanced });
  const config = `cluster_formation.peer_discovery_backend = classic_config\ncluster_formation.classic_config.nodes.1 = ${first.name}`;
  const join = () => RabbitServer.launch({ config, advanced, beside: first });
  return Promise.all([first, join(), join()]);
}

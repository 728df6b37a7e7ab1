// Runs each line of stdin under sandbox-runtime's library, and prints [seconds, status, stdout, stderr].
import { spawnSync } from "node:child_process";
import { createInterface } from "node:readline";

const [library, settings] = process.argv.slice(2);
const { SandboxManager } = await import(library);

await SandboxManager.initialize(JSON.parse(settings));
for await (const line of createInterface({ input: process.stdin })) {
  const began = performance.now();
  // With a socket for its stdin, as Node gives by default, bash may read the start-up files.
  const options = { shell: true, encoding: "utf8", stdio: ["ignore", "pipe", "pipe"] };
  const done = spawnSync(await SandboxManager.wrapWithSandbox(line), options);
  const seconds = (performance.now() - began) / 1000;
  SandboxManager.cleanupAfterCommand();
  console.log(JSON.stringify([seconds, done.status ?? -1, done.stdout, done.stderr]));
}
await SandboxManager.reset();

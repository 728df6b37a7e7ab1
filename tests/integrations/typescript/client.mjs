// For `node --eval`, with the client's major version and a server's command as arguments.
// It calls every tool, and prints each outcome as JSON.
const [version, command, ...args] = process.argv.slice(1);
const modules = {
  1: ["@modelcontextprotocol/sdk/client/index.js", "@modelcontextprotocol/sdk/client/stdio.js"],
  2: ["@modelcontextprotocol/client", "@modelcontextprotocol/client/stdio"],
};
const [{ Client }, { StdioClientTransport }] = await Promise.all(modules[version].map((name) => import(name)));

const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
try {
  const outcomes = {};
  for (const { name } of (await client.listTools()).tools) {
    outcomes[name] = await client.callTool({ name, arguments: {} }).catch((error) => ({ thrown: error.message }));
  }
  console.log(JSON.stringify(outcomes));
} finally {
  await client.close();
}

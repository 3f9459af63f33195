"""The recorder engine that runs the KCL MultiLangDaemon."""

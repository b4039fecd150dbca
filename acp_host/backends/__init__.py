"""The backends that come with the host. They use only the public interface."""
